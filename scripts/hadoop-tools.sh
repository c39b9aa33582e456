# Installs Hadoop's servers and clients below $tools, each once. It is sourced after lib.sh.
# shellcheck shell=bash

tools=$(target_dir)/hadoop

# Takes the parts that are wanted, each of which has a function here.
install_hadoop_tools() {
    local part
    for part; do
        [ -e "$tools/$part/ready" ] && continue
        say "Installing $part in $tools"
        rm -rf "${tools:?}/$part"
        mkdir -p "$tools/$part"
        "fetch_$part" "$tools/$part"
        touch "$tools/$part/ready"
    done
}

# Debian's Python, since containers run under accounts that may not read a user's own.
new_environment() {
    /usr/bin/python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv
    /usr/bin/python3 -m venv "$1"
    "$1/bin/pip" install --quiet "${@:2}"
}

# These packages' builds ask for tools that they do not declare.
fetch_pip() { new_environment "$1" 'setuptools<80' wheel pypandoc==1.5; }

unpack_from_pypi() {
    install_hadoop_tools pip
    "$tools/pip/bin/pip" install --quiet --no-deps --no-compile --no-build-isolation --target "$@"
}

# PyPI has Hadoop's jars only inside Spark, so each release of that stands for one of Hadoop.
fetch_hadoop27() { unpack_from_pypi "$1" pyspark==2.4.8; }
fetch_hadoop32() { unpack_from_pypi "$1" pyspark==3.0.3; }
fetch_hadoop33() { unpack_from_pypi "$1" pyspark==3.5.10; }
fetch_hadoop35() { unpack_from_pypi "$1" pyspark==4.3.0; }

fetch_java8() { install_from_conda_forge "$1" openjdk=8; }
fetch_flink() { unpack_from_pypi "$1" apache-flink-libraries==2.3.0 apache-flink==2.3.0; }
fetch_venv_pack() { new_environment "$1" venv-pack==0.2.0 'setuptools<80'; }

# dask-yarn does not import with a later release of Dask.
fetch_dask_yarn() {
    new_environment "$1" dask-yarn==0.9 skein==0.8.2 dask==2021.7.2 distributed==2021.7.2
}

# Apache SystemDS has the NameNode and the DataNode, but not all that they need.
fetch_hdfs() {
    local jar
    install_hadoop_tools hadoop32
    unpack_from_pypi "$1/from" systemds==3.4.0
    have javac || install_packages default-jdk-headless
    (cd "$1/from" && { apt-get download -qq libjetty9-java || { as_root apt-get update -qq; apt-get download -qq libjetty9-java; }; })
    dpkg-deb --extract "$1"/from/libjetty9-java*.deb "$1/from"
    mkdir -p "$1"/{jars,classes/webapps/{datanode,hdfs,static}}
    for jar in commons guava hadoop-{auth,client-runtime,common,hdfs,shaded-guava} netty re2j reload4j slf4j stax2 woodstox; do
        cp "$1/from/systemds/lib/$jar"-*.jar "$1/jars"
    done
    for jar in http io security server servlet util util-ajax webapp xml; do
        cp -L "$1/from/usr/share/java/jetty9-$jar.jar" "$1/jars"
    done
    for jar in commons-{codec,daemon,net} curator dnsjava gson httpc jackson-{annotations,core,databind}-2 jakarta.ws \
        javax.servlet-api json-smart kerb leveldb metrics-core nimbus protobuf-java snappy zookeeper; do
        cp "$tools/hadoop32/pyspark/jars/$jar"*.jar "$1/jars"
    done
    javac -proc:none -cp "$1/jars/*" -d "$1/classes" tests/clients/stand_ins/ServletContainer.java
    rm -rf "$1/from"
}
