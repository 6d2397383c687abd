"""A replacement for MineRL's data API that reads from a store.

Convert each environment once with `replaytool convert`, and then replace `import minerl` with
`from replaytool.compat import minerl`. Calls such as `minerl.data.make` then work as before. Only
`minerl.data` is provided, without its `download` function, and there are no environments.
"""

from replaytool.compat.minerl import data

__all__ = ["data"]
