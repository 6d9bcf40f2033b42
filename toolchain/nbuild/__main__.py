from nbuild.cli import main

main()
