import argparse

from bamsprod_optax import check

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bamsprod_optax.check", description=check.__doc__)
    parser.add_argument("--speed", action="store_true", help="then print a table of timings, in Markdown")
    try:
        check.run(speed=parser.parse_args().speed)
    except ArithmeticError as error:
        raise SystemExit(str(error)) from error
