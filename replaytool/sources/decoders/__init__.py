"""The building blocks that formats share.

Most modules here parse one kind of file without trusting it: `arrow`, `hdf5`, `images`, `npy`,
`pickles`, `tensors`, `text`, `video` and `zarr_rows`. The others work on the resulting arrays:
`rows` and `views` read them a block at a time, and `transitions` splits them into episodes.
"""
