from ablator.cli import main

main()
