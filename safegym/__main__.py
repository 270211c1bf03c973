from safegym.cli import main

main()
