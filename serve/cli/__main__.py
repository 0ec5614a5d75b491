from serve.cli.main import main

main()
