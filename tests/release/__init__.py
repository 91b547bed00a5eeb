"""Holds the promise that a program written against a release keeps working.

Each folder named for a version describes that release as facts, one to a line. The tests describe
this checkout in the same way, and every recorded fact must still be true. New facts are welcome.
`python -m tests.release.record` writes the folder of a new release. Never edit one by hand.
"""
