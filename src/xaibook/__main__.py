from xaibook.cli import main

main()
