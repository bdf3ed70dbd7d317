"""A real name node and data node on loopback, from what tools/install-hadoop has installed."""

import os
import subprocess
import time
from pathlib import Path

from object_store import free_port


class Hadoop:
    def __init__(self, directory):
        self.directory, self.home = Path(directory), Path(os.environ["HADOOP_FOR_TESTS"])
        self.port = free_port()
        self.url = f"hdfs://127.0.0.1:{self.port}"
        self._nodes = {}
        configuration = self.directory / "conf"
        for name in ("hdfs", "datanode", "static"):
            (configuration / "webapps" / name).mkdir(parents=True)
        # Each address is every interface's by default.
        listeners = ["namenode.http-address", "datanode.address", "datanode.ipc.address"]
        settings = {f"dfs.{name}": "127.0.0.1:0" for name in [*listeners, "datanode.http.address"]}
        settings |= {
            "fs.defaultFS": self.url,
            "hadoop.tmp.dir": self.directory / "data",
            "dfs.datanode.hostname": "127.0.0.1",
            "dfs.webhdfs.enabled": "false",
            "dfs.replication": 1,
            "dfs.heartbeat.interval": 1,
            "dfs.namenode.safemode.extension": 0,
            "ipc.client.connect.max.retries": 1,
        }
        properties = "".join(
            f"<property><name>{name}</name><value>{value}</value></property>"
            for name, value in settings.items()
        )
        for name in ("core-site.xml", "hdfs-site.xml"):
            (configuration / name).write_text(f"<configuration>{properties}</configuration>")
        jars = [it for it in (self.home / "jars").iterdir() if not it.name.startswith("spark")]
        self.environment = os.environ | {
            "JAVA_HOME": str(self.home / "java"),
            "ARROW_LIBHDFS_DIR": str(self.home),
            "CLASSPATH": os.pathsep.join(map(str, [configuration, *sorted(jars)])),
        }

    def __enter__(self):
        assert self._start("namenode.NameNode", "-format").wait() == 0
        self.start_name_node()
        self._start("datanode.DataNode")
        self._await("processReport")
        return self

    def __exit__(self, *_):
        for process in self._nodes.values():
            process.kill()
            process.wait()

    def start_name_node(self):
        (self.directory / "namenode.NameNode").unlink(missing_ok=True)
        self._start("namenode.NameNode")
        self._await("Leaving safe mode", "NameNode RPC up")

    def kill_name_node(self):
        self._nodes["namenode.NameNode"].kill()
        self._nodes["namenode.NameNode"].wait()

    def _start(self, name, *arguments):
        (logging := self.directory / "log4j.properties").write_text(
            "log4j.rootLogger=INFO,out\nlog4j.appender.out=org.apache.log4j.ConsoleAppender\n"
            "log4j.appender.out.layout=org.apache.log4j.SimpleLayout\n"
        )
        command = ["setpriv", "--pdeathsig", "KILL", self.home / "java/bin/java", "-Xmx512m"]
        command += [f"-Dlog4j.configuration={logging.as_uri()}"]
        command += [f"org.apache.hadoop.hdfs.server.{name}", *arguments]
        with (self.directory / name).open("w") as log:
            self._nodes[name] = subprocess.Popen(
                command, env=self.environment, stdout=log, stderr=log
            )
        return self._nodes[name]

    def _await(self, *lines):
        """Until the name node has logged them."""
        log, deadline = self.directory / "namenode.NameNode", time.monotonic() + 300
        while not all(line in log.read_text() for line in lines):
            is_alive = all(process.poll() is None for process in self._nodes.values())
            assert is_alive and time.monotonic() < deadline, log.read_text()  # noqa: PT018
            time.sleep(0.2)
