"""Repeats a call for other arguments with the same keys, without checking or planning it again.

`writer` makes a `script` of the call, and `table` finds it again by the arguments' `keys`. A script
first runs as Python. One that is used often joins a `tree` of `instructions`, which the native
`player` follows.
"""
