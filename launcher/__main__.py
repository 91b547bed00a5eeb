"""`python -m launcher`, which is how `serve` starts its children."""

from launcher.processes.orphans import die_with_parent

if __name__ == "__main__":
    die_with_parent()  # before the slow imports

    from launcher.cli import main

    main()
