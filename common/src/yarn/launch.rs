//! Turns YARN's launch context into a launch spec that runs a script, as YARN's own node does.

use std::collections::BTreeMap;

use super::docker::Docker;
use super::local_resource::{LocalResource, make_executable};
use crate::model::ids::AppId;
use crate::model::launch::{FileSpec, LaunchSpec, is_set_by_node};
use crate::model::time::Timestamp;
use crate::text::problem::Problem;
use crate::text::quoted;

const SCRIPT: &str = "launch_container.sh";
pub const TOKENS_FILE: &str = "container_tokens";
pub const TOKENS_VARIABLE: (&str, &str) =
    ("HADOOP_TOKEN_FILE_LOCATION", "@container.work_dir@/container_tokens");
const NO_CREDENTIALS: &[u8] = b"HDTS\0\0\0";
/// YARN's nodes always have a JAVA_HOME, and commands begin with it. They also have the working
/// directory in LOCAL_DIRS, where Skein looks for it.
const PREAMBLE: &str = r#"mkdir -p tmp
ln -sn "$PWD" "$LOCAL_DIRS/$CONTAINER_ID" 2>/dev/null
export JVM_PID=$$ NM_HOST=${CREEL_LABEL_YARN_HOST:-$NM_HOST}
if [ -z "$JAVA_HOME" ] && java=$(command -v java); then
    java=$(readlink -f "$java")
    export JAVA_HOME=${java%/bin/java}
fi
"#;
const NODES_VARIABLES: [(&str, &str); 8] = [
    ("CONTAINER_ID", "@container.id@"),
    TOKENS_VARIABLE,
    ("LOCAL_DIRS", "@app.dir@"),
    ("LOCAL_USER_DIRS", "@app.dir@"),
    ("LOG_DIRS", "@container.log_dir@"),
    ("NM_HOST", "@node.address@"),
    ("NM_HTTP_PORT", "@node.yarn.http_port:-0@"),
    ("NM_PORT", "@node.yarn.port:-0@"),
];
/// Java 8 has no such option, and passes over it.
const ADD_OPENS: &str =
    "-XX:+IgnoreUnrecognizedVMOptions --add-opens=java.base/java.lang=ALL-UNNAMED";

#[derive(Debug, Clone, Default)]
pub struct LaunchContext {
    /// Pieces of one line of shell.
    pub commands: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// By the name that each gets in the working directory.
    pub resources: BTreeMap<String, LocalResource>,
    /// A Hadoop file of tokens.
    pub credentials: Option<Vec<u8>>,
}

impl LaunchContext {
    /// With the variables that YARN gives only to a master.
    pub fn for_master(mut self, app: AppId, submitted_at: Timestamp) -> Self {
        self.environment.extend([
            ("APPLICATION_WEB_PROXY_BASE".to_owned(), format!("/proxy/{app}")),
            ("APP_SUBMIT_TIME_ENV".to_owned(), submitted_at.0.to_string()),
        ]);
        self
    }

    /// The script is a file, so that its variables are not in the list of processes.
    pub fn into_spec(mut self) -> Result<LaunchSpec, Problem> {
        self.environment.retain(|name, _| !is_the_nodes(name));
        let docker = Docker::of(&self.environment)?;
        let tokens = self.credentials.as_deref().unwrap_or(NO_CREDENTIALS);
        let tokens = FileSpec::inline(TOKENS_FILE, tokens);
        let files = Vec::from_iter(self.resources.into_iter().map(|(name, it)| it.into_file(name)));
        let mut spec = LaunchSpec {
            env: NODES_VARIABLES.map(|(name, value)| (name.to_owned(), value.to_owned())).into(),
            ..LaunchSpec::command(["/bin/bash", SCRIPT])
        };
        if let Some(Docker { image, mounts, is_without_script }) = docker {
            let chdir = Some("@container.work_dir@".to_owned());
            spec = LaunchSpec { image: Some(image), mounts, chdir, ..spec };
            if is_without_script {
                let words = self.commands.iter().flat_map(|piece| piece.split(','));
                spec.command = words.filter(|it| !it.is_empty()).map(str::to_owned).collect();
                spec.env.extend(self.environment);
                spec.files = files.into_iter().chain([tokens]).collect();
                return Ok(spec);
            }
        }
        let command = self.commands.join(" ");
        if command.trim().is_empty() {
            return Err(Problem::invalid("commands", "there is no command to run"));
        }
        if let Some(name) = self.environment.keys().find(|name| !is_shell_name(name)) {
            let detail = format!("{} cannot name a variable of a shell", quoted(name));
            return Err(Problem::invalid("environment", detail));
        }
        // Nothing is escaped: YARN's clients quote for exactly these two passes of a shell.
        let exports = in_order_of_use(&self.environment).into_iter();
        let exports = exports.map(|(name, value)| format!("export {name}=\"{value}\"\n"));
        let script = format!(
            "{PREAMBLE}{}{}exec /bin/bash -c \"{}\"\n",
            make_executable(&files),
            String::from_iter(exports),
            expand(&command)
        );
        let own = FileSpec {
            path: Some(SCRIPT.to_owned()),
            content: Some(script),
            ..FileSpec::default()
        };
        Ok(LaunchSpec { files: files.into_iter().chain([own, tokens]).collect(), ..spec })
    }
}

/// A master may pass on its whole environment, and its tasks must still have their own of these.
fn is_the_nodes(name: &str) -> bool {
    const AS_IN_YARN: [&str; 5] = ["USER", "LOGNAME", "HOME", "PWD", "JVM_PID"];
    const GPUS: [&str; 3] = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];
    NODES_VARIABLES.iter().any(|(known, _)| *known == name)
        || AS_IN_YARN.contains(&name)
        || GPUS.contains(&name)
        || is_set_by_node(name)
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

fn is_shell_name(text: &str) -> bool {
    text.starts_with(|c: char| !c.is_ascii_digit()) && text.chars().all(is_in_name)
}

/// YARN deletes every `}}`, which cuts nested JSON short. Here only a whole `{{NAME}}` is replaced.
fn expand(text: &str) -> String {
    let text = text.replace("<LOG_DIR>", "${LOG_DIRS}").replace("<CPS>", ":");
    let text = text.replace("<ADD_OPENS>", ADD_OPENS);
    let mut pieces = text.split("{{");
    let mut expanded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece.split_once("}}").filter(|(name, _)| is_shell_name(name)) {
            Some((name, rest)) => expanded.extend(["${", name, "}", rest]),
            None => expanded.extend(["{{", piece]),
        }
    }
    expanded
}

/// The variables, expanded, with each after the others that it uses.
fn in_order_of_use(environment: &BTreeMap<String, String>) -> Vec<(&str, String)> {
    let mut unplaced =
        BTreeMap::from_iter(environment.iter().map(|(name, value)| (&**name, expand(value))));
    let (mut ordered, mut open) = (Vec::new(), Vec::new());
    while let Some(first) = unplaced.pop_first() {
        open.push((first, 0));
        while let Some(((_, value), read)) = open.last_mut() {
            let Some(at) = value[*read..].find('$') else {
                ordered.extend(open.pop().map(|(variable, _)| variable));
                continue;
            };
            *read += at + 1;
            let used = value[*read..].trim_start_matches('{').split(|c| !is_in_name(c)).next();
            let used = unplaced.remove_entry(used.unwrap_or_default());
            open.extend(used.map(|variable| (variable, 0)));
        }
    }
    ordered
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dockers_variables_give_an_image_its_mounts_and_its_arguments() {
        let spec = |variables: &[(&str, &str)]| {
            let named = |(name, value): &(&str, &str)| {
                (format!("YARN_CONTAINER_RUNTIME_{name}"), value.to_string())
            };
            let environment = variables.iter().map(named).collect();
            LaunchContext { commands: vec!["sleep,9".into()], environment, ..Default::default() }
                .into_spec()
        };
        let image = ("DOCKER_IMAGE", "openjdk:8");
        let mounts = ("DOCKER_MOUNTS", "/a:/b:ro+rslave,/c:/shared,/e:/f:shared");
        let scripted = spec(&[("TYPE", "docker"), image, mounts]).unwrap();
        assert_eq!(scripted.image, Some("openjdk:8".parse().unwrap()));
        let shown = Vec::from_iter(scripted.mounts.iter().map(ToString::to_string));
        assert_eq!(shown, ["/a:/b:ro", "/c:/shared", "/e:/f"]);
        assert_eq!(scripted.command, ["/bin/bash", SCRIPT]);

        let direct = spec(&[image, ("DOCKER_RUN_OVERRIDE_DISABLE", "true")]).unwrap();
        assert_eq!(direct.command, ["sleep", "9"]);
        assert_eq!(spec(&[("TYPE", "default"), image, mounts]).unwrap().image, None);
        assert!(spec(&[("TYPE", "docker")]).unwrap_err().detail.contains("DOCKER_IMAGE"));
        assert!(spec(&[image, ("DOCKER_MOUNTS", "a:/b")]).unwrap_err().detail.contains("MOUNTS"));
    }

    #[test]
    fn only_whole_placeholders_are_replaced() {
        let text = r#"{{PWD}}<CPS>a {"a":{"b":1}} {{not one}} 1><LOG_DIR>/out"#;
        assert_eq!(expand(text), r#"${PWD}:a {"a":{"b":1}} {{not one}} 1>${LOG_DIRS}/out"#);
    }

    #[test]
    fn a_variable_comes_after_those_that_it_uses_even_in_a_circle() {
        let pairs = [("A", "$C:{{B}}:$A"), ("B", "${C}"), ("C", "c"), ("X", "$Y"), ("Y", "$X")];
        let environment = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let names = Vec::from_iter(in_order_of_use(&environment).into_iter().map(|(name, _)| name));
        assert_eq!(names, ["C", "B", "A", "Y", "X"]);
    }
}
