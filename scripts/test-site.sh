#!/usr/bin/env bash
# Runs one suite of tests/clients on a Hadoop site: a KDC, HDFS and a cluster, on a network of its own.
# It first installs what that needs. Further arguments go to unittest. The suite `bench` measures.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/lib.sh
. scripts/hadoop-tools.sh
PATH=$PATH:/usr/sbin:/sbin

suite=$1
shift
have javac || install_packages default-jdk-headless
{ have ip && have curl; } || install_packages iproute2 curl
{ have krb5kdc && have kadmin.local && have kinit; } || install_packages krb5-kdc krb5-admin-server krb5-user
run=(-m unittest discover --verbose --start-directory tests/clients --pattern "test_site_$suite.py")
case $suite in
hdfs) install_hadoop_tools hdfs hadoop35 ;;
clients) install_hadoop_tools hdfs java8 hadoop27 hadoop32 hadoop33 hadoop35 ;;
spark) install_hadoop_tools hdfs hadoop35 venv_pack ;;
flink) install_hadoop_tools hdfs hadoop35 flink ;;
mapreduce) install_hadoop_tools hdfs java8 hadoop27 ;;
dask) install_hadoop_tools hdfs java8 hadoop32 dask_yarn ;;
bench)
    install_hadoop_tools hdfs java8 hadoop27 hadoop35
    run=(tests/clients/bench_site.py)
    ;;
*) die "there is no suite $suite" ;;
esac

[ "$(id -u)" = 0 ] || say "Only root can make namespaces, so this suite runs with sudo"
as_root env PATH="$PATH" CREEL_BINARY="${CREEL_BINARY:-$(target_dir)/${PROFILE:-debug}/creel}" CREEL_TEST_HADOOP="$tools" \
    unshare --net --mount --uts sh -c 'ip link set lo up && exec "$@"' sh \
    scripts/with-postgres.sh /usr/bin/python3 -B "${run[@]}" "$@"
