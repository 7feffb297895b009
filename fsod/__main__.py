from fsod.cli import main

main()
