import pytest

import gpurun
from gpurun.usercode.screening import refuse_work_on_import

TRAIN = "def train():\n for batch in loader:\n  loss.backward()\n"
NET = "class Cnn(nn.Module): pass\n"


def screen(folder, script):
    refuse_work_on_import(folder / "net.py", script.encode())


@pytest.mark.parametrize(
    "script",
    [
        "args, _ = parser.parse_known_args()",
        'parser.parse_args("".split())',
        "parser.parse_args(args=[])",
        "parser.parse_args(())",
        "parser.parse_args(DEFAULTS)",
        "def options(words):\n return parser.parse_args(words)\noptions([])",
        "sys.argv = ['']\nparser.parse_args()",
        "del sys.argv[1:]\nparser.parse_args()",
        "try:\n parser.parse_args()\nexcept SystemExit:\n pass",
        "args = parser.parse_args() if __name__ == '__main__' else parser.parse_args([])",
        "if not cache.exists():\n torch.save(rows, cache)",
        "if not start.exists():\n torch.save(model.state_dict(), start)",
        "for p in paths:\n if p.exists():\n  continue\n torch.save(model.state_dict(), p)",
        "try:\n torch.load(path)\nexcept OSError:\n torch.save(model.state_dict(), path)",
        "def get():\n if p.exists():\n  return torch.load(p)\n torch.save(model, p)\nget()",
        "torch.save(vocabulary, 'vocabulary.pt')",
        f"{NET}model = Cnn()\ntorch.save(model(images), 'features.pt')",
        "buffer = io.BytesIO()\ntorch.save(model.state_dict(), buffer)",
        "with tempfile.TemporaryDirectory() as d:\n torch.save(model, f'{d}/size.pt')",
        "Net()(torch.zeros(1, 4)).sum().backward()",
        "model.train()\ntrainer.model.train()\ntokenizer.train(files, trainer)\nscaler.fit(rows)",
        "options.step()\nopt_scheduler.step()\nhelicopter.step(action)",
        f"{TRAIN}TRAIN = False\nif TRAIN:\n train()",
        f"{TRAIN}TRAIN = True\nif quick():\n TRAIN = False\nif TRAIN:\n train()",
        f"{TRAIN}go = True\ndef main(go):\n if go:\n  train()\nmain(False)",
        f"{TRAIN}if os.environ.get('TRAIN'):\n train()",
        f"{TRAIN}debugging and train()",
        f"{TRAIN}match mode:\n case 'train':\n  train()",
        f"{TRAIN}for name in names:\n if not cached(name):\n  train()",
        f"{TRAIN}if __name__ in ('__main__', '__mp_main__'):\n train()",
        "DEBUG = False\nfor size in sizes:\n if DEBUG:\n  loss.backward()",
        "def steps():\n while True:\n  yield optimizer.step()\nstream = steps()",
        "class Learner:\n def fit(self):\n  self.optimizer.step()",
        "spm.SentencePieceTrainer.train(input='corpus.txt')",
        "def epoch(train):\n for x in rows:\n  if train:\n   loss.backward()\nepoch(False)",
        "def epoch(train):\n for i in rows:\n  if train and i % 2:\n   opt.step()\nepoch(False)",
        "def again():\n again()\nagain()",
    ],
)
def test_harmless_look_alikes_pass(tmp_path, script):
    screen(tmp_path, script)


@pytest.mark.parametrize(
    ("script", "line", "work"),
    [
        ("parser.parse_args(None, namespace=options)", 1, "parse"),
        ("parser.parse_args(sys.argv[1:])", 1, "parse"),
        ("if parser.parse_args().quick:\n size = 1", 1, "parse"),
        ("def options():\n return parser.parse_args()\nsize = options().size", 3, "parse"),
        ("class Config:\n args = parser.parse_args()", 2, "parse"),
        ("try:\n parser.parse_args()\nexcept ValueError:\n pass", 2, "parse"),
        ("torch.save(net, PATH)", 1, "overwrite"),
        (f"{NET}cnn = Cnn()\ntorch.save(obj=cnn, f='cnn.pt')", 3, "overwrite"),
        (f"{NET}cnn = Cnn().to(device)\ntorch.save(cnn, 'cnn.pt')", 3, "overwrite"),
        ("state = {'weights': cnn.state_dict()}\ntorch.save(state, 'last.pt')", 2, "overwrite"),
        ("with open('m.pt', 'wb') as f:\n torch.save(model.state_dict(), f)", 2, "overwrite"),
        ("while step < 9:\n optimizerD.step()", 2, "start training"),
        ("def step():\n loss.backward()\nstep()\nfor _ in range(9):\n step()", 5, "start training"),
        ("for phase in phases:\n if phase == 'train':\n  loss.backward()", 3, "start training"),
        ("def rate(i):\n pass\nfor i in steps:\n if i % 2:\n  opt.step()", 5, "start training"),
        ("for x in rows:\n if x is None:\n  continue\n loss.backward()", 4, "start training"),
        (f"{TRAIN}losses = [train() for _ in range(9)]", 4, "start training"),
        (f"{TRAIN}for loss in train():\n print(loss)", 4, "start training"),
        (f"{TRAIN}TRAIN = True\nif TRAIN:\n train()", 6, "start training"),
        (f"{TRAIN}if has_gpu():\n train()\nelse:\n train()", 5, "start training"),
        (f"{TRAIN}try:\n train()\nexcept KeyboardInterrupt:\n pass", 5, "start training"),
        (f"{TRAIN}if __name__ == '__main__':\n pass\nelse:\n train()", 7, "start training"),
        ("lightning.Trainer(max_epochs=3).fit(model)", 1, "start training"),
        ("trainer.train()", 1, "start training"),
    ],
)
def test_sure_work_is_refused(tmp_path, script, line, work):
    with pytest.raises(gpurun.InputError, match=f"line {line}: importing this file would {work}"):
        screen(tmp_path, script)
