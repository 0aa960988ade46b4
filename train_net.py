#!/usr/bin/env python
"""Trains or evaluates a detector. The same as `longtail train`."""

import sys

from longtail.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
