from pdjax.cli import program

program()
