"""Is `gpurun bench` fair? A contender against itself, and its projection against real runs."""

from timing import EXPERIMENTS, GPURUN, in_turns, median, timed

CASES = {
    "xor, hidden 64": [EXPERIMENTS / "xor.toml", "--set=model.hidden=64"],
    "xor": [EXPERIMENTS / "xor.toml"],
    "mnist": [EXPERIMENTS / "mnist.toml"],
}


def main():
    for name in ("xor, hidden 64", "mnist"):
        command = [*GPURUN, "bench", *CASES[name], "--contenders=device.name=cpu,cpu", "--json"]
        ties = sum(timed(command).result["verdicts"][0]["kind"] == "tie" for _ in range(10))
        print(f"{name} against itself: too close to call {ties} times in 10", flush=True)
    for name, case in CASES.items():
        bench = [*GPURUN, "bench", *case, "--contenders=device.name=cpu", "--json"]
        runs = in_turns(
            {"bench": bench, "exp": [*GPURUN, "exp", *case, "--device=cpu", "--json"]}, 3
        )
        projected = median(runs["bench"], lambda run: run.result["cells"][0]["median_seconds"])
        real = median(
            runs["exp"],
            lambda run: run.result["seconds"]["train"] + run.result["seconds"]["evaluate"],
        )
        print(
            f"{name}: projected {projected:.2f} s, real {real:.2f} s, {projected / real - 1:+.0%}"
        )
    example = timed([*GPURUN, "bench", EXPERIMENTS / "xor.toml", "--vary=model.hidden=64,256,1024"])
    print(f"xor at three sizes took {example.seconds:.0f} s")


if __name__ == "__main__":
    main()
