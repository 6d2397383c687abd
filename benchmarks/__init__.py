"""Speed and memory, as ratios measured side by side. Run them with `scripts/benchmark`."""
