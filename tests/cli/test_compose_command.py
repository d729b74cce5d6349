from pathlib import Path


def test_it_prints_our_file(run):
    file = Path(__file__).parents[2] / "docker-compose.yml"
    assert run("compose").out.decode() == file.read_text(encoding="utf-8")
