"""Grid keys, validated run settings and the component registry. Nothing here imports torch."""
