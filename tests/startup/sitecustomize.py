"""Python imports this at start-up in every process that the tests start."""

import loopback

loopback.watch()
