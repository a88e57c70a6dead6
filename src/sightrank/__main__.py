from sightrank.cli import run_process

run_process()
