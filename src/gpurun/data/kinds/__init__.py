"""The four kinds of data: tensors, a Dataset with numbered rows, whole batches, and a stream.

Each is a `Split`, which samples, reads, holds out and refuses for itself. Only the code that makes
splits and their batch sources knows which one it has.
"""
