from graphrewrite.cli.main import main

main()
