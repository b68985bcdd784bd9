"""Times `graphrewrite inspect` against `saved_model_cli show --all`, as whole processes."""

import argparse
import sys
from pathlib import Path

from stopwatch import medians, process


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", help="a Keras ResNet50 export, as keras_models.py writes it")
    export = parser.parse_args().export
    peer = process(
        Path(sys.executable).with_name("saved_model_cli"), "show", "--all", "--dir", export
    )
    inspect = process(sys.executable, "-m", "graphrewrite", "inspect", export)
    theirs, ours = medians([peer, inspect], rounds=3)
    print(f"saved_model_cli: {theirs:.2f} s, inspect: {ours:.2f} s, {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
