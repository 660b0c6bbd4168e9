"""`python -m dpfix`."""

from dpfix.cli import main

if __name__ == "__main__":
    main()
