"""Everything that reads a store: episodes, sequences, transitions, batches and statistics.

This package needs only NumPy until it meets a compressed field. It starts no processes, and no
threads except for the decoding threads that `open_store(threads=...)` asks for.

Start with `store`, which has `open_store` and `Store`. A batch is made in four stages:

1. `batches`, `mixtures` and `lanes` choose which samples come next.
2. `sequences`, `transitions` and `goals` turn each sample into row numbers.
3. `gather` works out where each field's values for those rows come from.
4. `batch_plan` copies the values out of the stored arrays, which `columns` reads.

A "row" is one step's entry in a field's array. Each array holds all episodes, end to end.
"""
