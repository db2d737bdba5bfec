# shellcheck shell=bash
# The Python package on Soft-RoCE: the tests that are marked `guest`.
# usual kernel: 6.1
# host: tools/stages/python --build
. tests/guest/lib.sh

has_io_uring || exit 0
export PYTHONPATH=$PWD/target/python/site PATH=$PWD/target/python/tools/bin:$PATH
# Each thread of OpenBLAS costs start-up time.
export OPENBLAS_NUM_THREADS=1
unset PINFOLD_FABRIC

pytest --quiet --assert plain -m guest python/tests
