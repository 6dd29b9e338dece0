from pointworld_assets.cli import main

main()
