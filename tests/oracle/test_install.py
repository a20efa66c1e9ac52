"""A project outside the checkout, with the manual's CMake lines and two example programs."""

import os
import re
import shutil
import subprocess
import tarfile

import pytest
from snippets import ROOT, blocks

FINDING, FETCHING = blocks(ROOT / "docs" / "building.md", "cmake")


def call(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@pytest.fixture(scope="module")
def cache(bin_dir):
    text = (bin_dir.parent / "CMakeCache.txt").read_text()
    return dict(re.findall(r"^(\w+):\w+=(.*)", text, re.MULTILINE))


@pytest.fixture(scope="module")
def installed(bin_dir, cache, tmp_path_factory):
    """CPack's archive, unpacked."""
    folder = tmp_path_factory.mktemp("installed")
    call(
        cache["CMAKE_CPACK_COMMAND"], "--config", bin_dir.parent / "CPackConfig.cmake", "-B", folder
    )
    (archive,) = folder.glob("*.tar.gz")
    with tarfile.open(archive) as opened:
        opened.extractall(folder, filter="data")
    return folder / archive.name.removesuffix(".tar.gz")


@pytest.fixture
def configure(cache, tmp_path):
    def command(lines, prefixes, *options):
        shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
        (tmp_path / "CMakeLists.txt").write_text(lines)
        kept = ["CMAKE_C_COMPILER", "CMAKE_CXX_COMPILER", "CMAKE_MAKE_PROGRAM", "CMAKE_GENERATOR"]
        options += tuple(f"-D{name}={cache[name]}" for name in kept)
        folders = ["-S", tmp_path, "-B", tmp_path / "build"]
        return [cache["CMAKE_COMMAND"], *folders, f"-DCMAKE_PREFIX_PATH={prefixes}", *options]

    return command


def check_programs(cache, build):
    call(cache["CMAKE_COMMAND"], "--build", build, "--parallel", os.cpu_count())
    first, second = (call(build / name, build / "net") for name in ("compress", "run"))
    assert "Packed: true" in second
    assert first.split("Scores:")[1] == second.split("Scores:")[1]
    libraries = call("ldd", build / "run")
    assert len(re.findall(r"^\s*libtorch_cpu", libraries, re.MULTILINE)) == 1
    assert "highs" not in libraries and "libcurl" not in libraries


def test_the_archive_holds_only_what_is_public(installed):
    reached, unread = set(), ["torchsmash/hub.h"]
    while unread:
        if (header := installed / "include" / unread.pop()) not in reached:
            reached.add(header)
            unread += re.findall(r'#include "(.*)"', header.read_text())
    assert set((installed / "include").rglob("*.h")) == reached
    assert [path.name for path in installed.rglob("*.so*")] == ["libtorchsmash_runtime.so"]
    assert "gptq" in call(installed / "bin" / "torchsmash", "algorithms")
    assert str(installed) in call("ldd", installed / "bin" / "torchsmash")


def test_no_library_is_taken_from_the_working_directory(bin_dir, installed):
    for folder in (bin_dir.parent, installed):
        for file in (folder / "bin" / "torchsmash", *folder.glob("lib*/libtorchsmash_runtime.so")):
            (path,) = re.findall(r"Library r(?:un)?path: \[(.*)\]", call("readelf", "-d", file))
            assert all(entry.startswith(("/", "$ORIGIN")) for entry in path.split(":"))


def test_a_project_uses_the_archive(cache, configure, installed, tmp_path):
    (tmp_path / "hub.cpp").write_text(
        "#include <torchsmash/hub.h>\n"
        "int main(int, char** names) {\n"
        "  torchsmash::hub::load_language_model(names[1]);\n"
        "  torchsmash::hub::load_data(names[2]);\n"
        "}\n"
    )
    lines = FINDING + "add_executable(hub hub.cpp)\ntarget_link_libraries(hub torchsmash::hub)\n"
    call(*configure(lines, f"{installed};{cache['CMAKE_PREFIX_PATH']}"))
    check_programs(cache, tmp_path / "build")


def test_the_static_libraries_call_no_compilers_openmp(installed):
    """Another compiler, whose OpenMP has other symbols, must be able to link them."""
    archives = list(installed.rglob("*.a"))
    assert archives and not re.findall(r"U (?:__kmpc|GOMP)_\w+", call("nm", "-u", *archives))


def test_the_runtime_needs_only_libtorch(cache, configure, installed):
    prefixes = f"{installed};{cache['CMAKE_PREFIX_PATH']}"
    absent = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("highs", "fmt", "CURL", "hwy")]
    start = FINDING.split("find_package")[0]
    lines = start + "find_package(torchsmash REQUIRED COMPONENTS runtime)\n"
    lines += "add_executable(run load_module.cpp)\ntarget_link_libraries(run torchsmash::runtime)\n"
    call(*configure(lines, prefixes, *absent))

    other = "set(Torch_VERSION 2.1.0)\nset(Torch_VERSION_MAJOR 2)\nset(Torch_VERSION_MINOR 1)\n"
    lines = (
        start + f"find_package(Torch)\n{other}find_package(torchsmash REQUIRED COMPONENTS runtime)"
    )
    result = subprocess.run(configure(lines, prefixes), capture_output=True, text=True)
    assert "it was built for LibTorch" in result.stderr


def test_a_project_fetches_the_repository(cache, configure, tmp_path):
    if "TORCHSMASH_FETCH_PREFIXES" not in os.environ:
        pytest.skip("this builds the project again; `make test-wheel` runs it")
    fetching = re.sub(r"GIT_REPOSITORY \S+", f"GIT_REPOSITORY {ROOT.as_uri()}", FETCHING)
    commit = call("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    fetching = re.sub(r"GIT_TAG \w+", f"GIT_TAG {commit}", fetching)
    lines = FINDING.replace("find_package(torchsmash REQUIRED)\n", fetching)
    assert lines != FINDING
    # The wheel's CMake files try out nvcc with our Clang, which is newer than nvcc knows.
    cuda = ["-DTORCH_CUDA_ARCH_LIST=8.0", "-DCMAKE_CUDA_FLAGS=-allow-unsupported-compiler"]
    # The tests' own compiler would also see the LibTorch that is installed beside it.
    prefixes = os.environ["TORCHSMASH_FETCH_PREFIXES"]
    tools = f"{prefixes.split(';')[-1]}/bin"
    compilers = [f"-DCMAKE_C_COMPILER={tools}/clang", f"-DCMAKE_CXX_COMPILER={tools}/clang++"]
    call(*configure(lines, prefixes, *cuda), *compilers)
    check_programs(cache, tmp_path / "build")
