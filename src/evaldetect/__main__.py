"""`python -m evaldetect`, which is also how torchrun starts a command."""

from evaldetect.cli.main import main

main()
