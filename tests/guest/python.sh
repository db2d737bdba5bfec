# shellcheck shell=bash
# The Python package on Soft-RoCE: the tests that are marked `guest`.
# usual kernel: 6.1
# host: tools/stages/python --build
. tests/guest/lib.sh

if [ "$VM_KERNEL" = 5.10 ]; then
	echo "skipped: the tests need a newer io_uring"
	exit
fi

export PYTHONPATH=$PWD/target/python/site PATH=$PWD/target/python/tools/bin:$PATH
# These only save time.
export OPENBLAS_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
unset PINFOLD_FABRIC

pytest --quiet --assert plain -m guest python/tests
