from rcal_dist.cli import main

main()
