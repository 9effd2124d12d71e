"""The input contract, a small compiler: program or archive -> spec -> plan -> check."""
