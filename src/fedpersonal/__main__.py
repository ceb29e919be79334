from fedpersonal.cli import main

main()
