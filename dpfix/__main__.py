"""`python -m dpfix`."""

from dpfix.commands import main

if __name__ == "__main__":
    main()
