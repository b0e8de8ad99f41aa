from wardmesh.cli.main import main

main()
