//! Client commands: what they printed, and those that are still running.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, ChildStdout, Command, Output, Stdio};

use serde_json::Value;

#[track_caller]
pub fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn json(output: Output) -> Value {
    serde_json::from_str(&stdout(output)).unwrap()
}

#[track_caller]
pub fn assert_fails(output: Output, code: i32, message: &str) {
    assert!(
        output.status.code() == Some(code)
            && String::from_utf8_lossy(&output.stderr).contains(message),
        "{output:?}"
    );
}

/// Each line with its columns one space apart.
pub fn lines(output: Output) -> Vec<String> {
    stdout(output)
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect()
}

/// A command whose output is read while it runs. It is killed if the test ends first.
pub struct Running {
    pub process: Child,
    pub stdout: Option<Lines<BufReader<ChildStdout>>>,
    stderr: Lines<BufReader<ChildStderr>>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let stdout = process.stdout.take().map(|pipe| BufReader::new(pipe).lines());
        Self { stdout, stderr: BufReader::new(process.stderr.take().unwrap()).lines(), process }
    }

    pub fn line(&mut self) -> String {
        self.stdout.as_mut().unwrap().next().unwrap().unwrap()
    }

    pub fn note(&mut self) -> String {
        self.stderr.next().unwrap().unwrap()
    }

    /// Its exit code, and the rest of its stdout and stderr.
    pub fn end(&mut self) -> (Option<i32>, Vec<String>, String) {
        let stdout = self.stdout.take().into_iter().flatten().map(Result::unwrap).collect();
        let stderr: Vec<String> = self.stderr.by_ref().map(Result::unwrap).collect();
        (self.process.wait().unwrap().code(), stdout, stderr.join("\n"))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
