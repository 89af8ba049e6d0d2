"""The built-in heads, one file each. Their pages under docs/ list where each departs from its paper."""
