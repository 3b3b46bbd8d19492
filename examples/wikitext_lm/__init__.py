"""The training and evaluation that every `examples/{train,eval}_*_wikitext103.py` script shares.

Text flows `corpus` or `documents` -> `tokenizer` -> `token_cache` -> `batches`. `train` drives `step`, after
`tuning` if asked, and keeps its results in a `run_folder`; `evaluate` scores a `saved_model`. `options` lists
what both take, and `flags` makes their command lines from it. What is read back from disk is checked by
`records` and `checksums`. `utilization` and `profiling` say how fast a step is, and why.
"""
