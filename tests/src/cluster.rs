//! Agent processes for one test, and ranks that use them.
//!
//! With `DPUCOLL_TEST_VERBS` set, as in the RDMA lab, every cluster uses the verbs link and the verbs
//! fabric, and each agent has process ids and shared memory of its own.

use crate::process::{PATIENCE, Process, built};
use dpucoll::{JoinOptions, Session, Team, TeamId};
use serde_json::Value;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

pub const NOBODY: u32 = 65534;
pub const SECRET: (&str, &str) = ("FABRIC__SECRET", "a-secret-of-this-cluster");

pub fn uses_verbs() -> bool {
    std::env::var_os("DPUCOLL_TEST_VERBS").is_some()
}

/// A size in bytes, cut down where the link is emulated.
pub fn scaled(bytes: usize) -> usize {
    if uses_verbs() { bytes / 16 } else { bytes }
}

pub struct Agent {
    pub process: Process,
    pub host: String,
    pub fabric: String,
    pub http: String,
}

impl Agent {
    /// The agent with settings given as `("SECTION__KEY", value)`.
    pub fn command(
        program: &Path,
        socket: &Path,
        node: usize,
        settings: &[(&str, &str)],
    ) -> Command {
        let mut command = Command::new(program);
        command.env("DPUCOLL_HOST__LISTEN", socket);
        if uses_verbs() {
            command = Command::new("unshare");
            command.args(["--pid", "--ipc", "--mount-proc", "--kill-child"]).arg(program);
            command
                .env("DPUCOLL_HOST__LISTEN", "127.0.0.1:0")
                .env("DPUCOLL_FABRIC__TRANSPORT", "verbs");
            command.env("DPUCOLL_RDMA__DEVICE", format!("rxe{}", 1 - node % 2));
        }
        let defaults = [
            ("FABRIC__LISTEN", "127.0.0.1:0"),
            ("HTTP__LISTEN", "127.0.0.1:0"),
            ("LOG__FORMAT", "json"),
        ];
        command.envs(
            defaults.iter().chain(settings).map(|(key, value)| (format!("DPUCOLL_{key}"), value)),
        );
        command
    }

    pub fn start(command: &mut Command) -> Self {
        let mut process = Process::start(command);
        // Warnings about its settings may come first.
        let ready: Value = std::iter::repeat_with(|| process.line())
            .map(|line| {
                serde_json::from_str(&line).unwrap_or_else(|_| panic!("the agent said: {line}"))
            })
            .find(|entry: &Value| entry["fields"]["message"] == "ready")
            .unwrap();
        if uses_verbs() {
            let children =
                std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", process.pid));
            process.pid = children.unwrap().trim().parse().unwrap();
        }
        let [host, fabric, http] = ["host", "fabric", "http"]
            .map(|field| ready["fields"][field].as_str().unwrap().to_owned());
        Self { process, host, fabric, http }
    }

    pub fn connect(&self) -> Session {
        Session::connect_to(&self.host).unwrap()
    }

    /// An HTTP answer's status and body.
    pub fn get(&self, path: &str) -> (u16, String) {
        let mut stream = std::net::TcpStream::connect(&self.http).unwrap();
        write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
    }

    /// The sum of a metric's series, named without `dpucoll_`, or of those whose labels start as given.
    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        let (name, text) = (format!("dpucoll_{name}"), self.get("/metrics").1);
        let is_it = |line: &&str| {
            line.strip_prefix(&name).is_some_and(|rest| rest.starts_with([' ', '{', ',', '}']))
        };
        let values = text
            .lines()
            .filter(is_it)
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        let sum = values.reduce(|a, b| a + b);
        assert!(sum.is_some(), "the agent serves no {name}");
        sum.unwrap()
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.get("/v1/status").1).unwrap()
    }
}

/// An aggregator, unless the settings say otherwise.
pub fn helper(settings: &[(&str, &str)]) -> Agent {
    let own = [&[SECRET, ("ROLE", "aggregator")], settings].concat();
    Agent::start(&mut Agent::command(&built("dpucoll-agent"), Path::new(""), 0, &own))
}

pub struct Cluster {
    pub agents: Vec<Agent>,
    pub folder: tempfile::TempDir,
}

/// One rank, in this process, with a session of its own.
pub struct Rank {
    pub session: Session,
    pub team: Team,
}

impl Cluster {
    pub fn new(nodes: usize, settings: &[(&str, &str)]) -> Self {
        Self::as_user(None, nodes, settings)
    }

    pub fn as_user(user: Option<u32>, nodes: usize, settings: &[(&str, &str)]) -> Self {
        let mut cluster = Self { agents: Vec::new(), folder: tempfile::tempdir().unwrap() };
        std::fs::set_permissions(&cluster.folder, PermissionsExt::from_mode(0o777)).unwrap();
        let program = if user.is_some() {
            cluster.public_copy("dpucoll-agent")
        } else {
            built("dpucoll-agent")
        };
        for node in 0..nodes {
            let mut command = Agent::command(&program, &cluster.socket(node), node, settings);
            user.inspect(|user| _ = command.uid(*user).gid(*user));
            cluster.agents.push(Agent::start(&mut command));
        }
        cluster
    }

    /// The settings of the agents, and those of their aggregator, which is returned beside them.
    pub fn aggregated(
        nodes: usize,
        settings: &[(&str, &str)],
        of_aggregator: &[(&str, &str)],
    ) -> (Self, Agent) {
        let hub = helper(&[settings, of_aggregator].concat());
        let own = [&[SECRET], settings, &[("FABRIC__AGGREGATOR", &hub.fabric)]].concat();
        (Self::new(nodes, &own), hub)
    }

    /// An agent for each list of settings.
    pub fn each_with<'a, const N: usize>(
        all: impl IntoIterator<Item = [(&'a str, &'a str); N]>,
    ) -> Self {
        let mut cluster = Self::new(0, &[]);
        for (node, settings) in all.into_iter().enumerate() {
            let mut command =
                Agent::command(&built("dpucoll-agent"), &cluster.socket(node), node, &settings);
            cluster.agents.push(Agent::start(&mut command));
        }
        cluster
    }

    pub fn socket(&self, node: usize) -> std::path::PathBuf {
        self.folder.path().join(format!("{node}.sock"))
    }

    /// A built program, where any user may run it. Another process copies it, because a file that
    /// this one has had open for writing may still be so in a child that is starting.
    pub fn public_copy(&self, name: &str) -> std::path::PathBuf {
        crate::process::success(Command::new("cp").arg(built(name)).arg(self.folder.path()));
        self.folder.path().join(name)
    }

    /// A team with a rank on each of the listed nodes.
    pub fn team(&self, layout: &[usize]) -> Vec<Rank> {
        team_of(layout.iter().map(|node| self.agents[*node].connect()).collect(), |options| options)
    }

    /// A program's command for a rank on each of the listed nodes.
    pub fn commands(&self, program: &Path, layout: &[usize], arguments: &[&str]) -> Vec<Command> {
        rank_commands(
            program,
            &layout.iter().map(|node| &self.agents[*node].host[..]).collect::<Vec<_>>(),
            arguments,
        )
    }

    /// Starts a `test-rank` on each of the listed nodes.
    pub fn spawn(&self, layout: &[usize], arguments: &[&str]) -> Vec<Process> {
        self.commands(&built("test-rank"), layout, arguments)
            .iter_mut()
            .map(Process::start)
            .collect()
    }
}

pub fn rank_commands(program: &Path, agents: &[&str], arguments: &[&str]) -> Vec<Command> {
    let id = Session::connect_to(agents[0]).unwrap().new_team_id().unwrap();
    let command = |(rank, agent): (usize, &&str)| {
        let mut command = Command::new(program);
        command.args(arguments).env("DPUCOLL_AGENT", agent).env("DPUCOLL_TEAM_ID", id.to_string());
        command.env("DPUCOLL_RANK", rank.to_string()).env("DPUCOLL_SIZE", agents.len().to_string());
        command
    };
    agents.iter().enumerate().map(command).collect()
}

pub fn team_of(sessions: Vec<Session>, adjust: impl Fn(JoinOptions) -> JoinOptions) -> Vec<Rank> {
    let (id, size): (TeamId, _) = (sessions[0].new_team_id().unwrap(), sessions.len() as u32);
    let join = |(session, rank): (Session, u32)| {
        let team = session.join(&id, adjust(JoinOptions::new(rank, size))).unwrap();
        team.set_timeout(Some(PATIENCE));
        Rank { session, team }
    };
    let ranks: Vec<_> = sessions.into_iter().zip(0..).map(join).collect();
    ranks.iter().for_each(|rank| rank.team.ready().unwrap());
    ranks
}

/// Every rank of a team on one node calls this. It returns once their calls go to the node engine.
pub fn enter_engine(team: &Team) {
    crate::process::eventually("the team uses the node engine", || {
        team.run(dpucoll::Collective::barrier(), ()).unwrap();
        team.last_algorithm().unwrap() == "by-ranks"
    });
}

/// Runs `work` for every item at once, each in a thread.
pub fn each<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Gives this thread, and the processes that it starts, a network of their own.
#[allow(unsafe_code)]
pub fn enter_private_network() {
    // SAFETY: a network namespace changes nothing that Rust relies on.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
    crate::process::success(Command::new("ip").args(["link", "set", "lo", "up"]));
}
