from exportkit._cli.commands import main

main(prog_name="exportkit")
