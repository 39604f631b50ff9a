from simplenn_jax.cli.app import main

main()
