"""The input contract: program or archive -> spec -> plan -> generated check."""
