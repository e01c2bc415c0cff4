//! A process's connection to its agent.

use crate::connecting::connection::Connection;
use crate::connecting::settings::HostSettings;
use crate::posting::queue::Queue;
use crate::{Buffer, Element, JoinOptions, Result, Team, TeamId, exchange};
use dpucoll_common::auth::Key;
use dpucoll_common::control::SYSTEM_SOCKET;
use dpucoll_common::launcher::{Placement, variable};
use dpucoll_common::team::Origin;
use dpucoll_common::{Error, error};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// A connection to an agent. Clones share it, from any thread. It ends when the last clone, team and
/// request has been dropped. A forked child must connect again.
#[derive(Clone)]
pub struct Session {
    queue: Arc<Queue>,
    rendezvous: Option<Arc<str>>,
}

impl Session {
    /// Connects to the agent that `DPUCOLL_AGENT` or `/etc/dpucoll/host.toml` names, or else to the
    /// system's.
    pub fn connect() -> Result<Self> {
        Self::connect_for(crate::connecting::starter::spans_machines())
    }

    /// For the torch backend, which may learn only later that its job spans machines.
    #[doc(hidden)]
    pub fn connect_for(spans_machines: bool) -> Result<Self> {
        let settings = HostSettings::load()?;
        let agent = settings.agent()?.unwrap_or(SYSTEM_SOCKET.into());
        let public =
            spans_machines.then(|| crate::connecting::starter::public_agent(&agent, &settings));
        Self::open(&public.flatten().unwrap_or(agent), &settings)
    }

    /// Connects to the agent at a socket's path or, over RDMA, at `host:port`.
    pub fn connect_to(agent: &str) -> Result<Self> {
        Self::open(agent, &HostSettings::load()?)
    }

    fn open(agent: &str, settings: &HostSettings) -> Result<Self> {
        crate::node::pull_from()?;
        let connection = Arc::new(Connection::open(agent, settings)?);
        let link = crate::link::open(connection.clone(), settings)?;
        Ok(Self {
            queue: Queue::new(connection, link),
            rendezvous: settings.rendezvous.as_deref().map(Arc::from),
        })
    }

    /// Whether the agent is on another computer, such as a DPU, and reaches this one by RDMA.
    pub fn is_remote(&self) -> bool {
        self.queue.connection.is_remote
    }

    /// For the MPI layer: what the agent said of itself.
    #[doc(hidden)]
    pub fn welcome(&self) -> &dpucoll_common::control::Welcome {
        &self.queue.connection.welcome
    }

    /// For `dpucoll doctor`: which paths this host's RDMA devices take.
    #[doc(hidden)]
    pub fn rdma_paths(&self) -> Vec<String> {
        self.queue().link.rdma_paths()
    }

    /// Allocates `len` zeroed elements of registered memory.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.queue
            .allocator
            .allocate(&*self.queue.link, len.saturating_mul(size_of::<T>()))
            .map(Buffer::new)
    }

    /// Makes the id of a new team, which this process must be among the ones to join.
    pub fn new_team_id(&self) -> Result<TeamId> {
        self.queue.connection.new_team_id()
    }

    /// Joins a team without waiting for the others. Operations queue until it has formed.
    pub fn join(&self, id: &TeamId, options: JoinOptions) -> Result<Team> {
        Team::found(self.queue.clone(), Origin::Id(id.clone()), id.token, options)
    }

    /// Forms a new team of all the ranks that `dpucoll run`, `mpirun`, `srun` or `torchrun` started,
    /// and waits for them. With no launcher, it is a team of one.
    pub fn world(&self) -> Result<Team> {
        static WORLDS: AtomicU64 = AtomicU64::new(0);
        let (mut id, options) = match Placement::from_environment()? {
            Some(placement) => {
                let (id, size) = self.launchers_team(&placement)?;
                (id, JoinOptions::new(placement.rank, size))
            }
            None => (self.new_team_id()?, JoinOptions::new(0, 1)),
        };
        id.token = id.token.derive("world", &WORLDS.fetch_add(1, Relaxed).to_le_bytes());
        let options = options.name(variable("DPUCOLL_JOB_NAME").unwrap_or("world".into()));
        let token = id.token;
        let team = Team::found(self.queue.clone(), Origin::Launcher(id), token, options)?;
        team.ready().map(|()| team)
    }

    /// Its id and its size.
    fn launchers_team(&self, placement: &Placement) -> Result<(TeamId, u32)> {
        if let Some(size) = placement.size {
            if let Some(id) = variable("DPUCOLL_TEAM_ID").filter(|_| !placement.is_inside_dpucoll) {
                return Ok((
                    id.parse().map_err(|error: Error| error.within("DPUCOLL_TEAM_ID"))?,
                    size,
                ));
            }
            let has_one_agent = placement.is_one_machine && HostSettings::load()?.agents.len() <= 1;
            let own = has_one_agent.then_some(self.welcome().fabric_address.as_str());
            // Anyone can guess a job's variables, so its token comes from a key that only its user is given.
            let key = self.welcome().user_key.filter(|(_, is_shared)| has_one_agent || *is_shared);
            let must_exchange =
                variable("SLURM_JOB_ID").is_some() && key.is_none() && placement.speaks_pmi;
            if let Some(agent) = own.or(self.rendezvous.as_deref()).filter(|_| !must_exchange) {
                let user = || {
                    Key::default()
                        .derive("user", &rustix::process::geteuid().as_raw().to_le_bytes())
                };
                let token = key.map_or_else(user, |(key, _)| key).derive("job", &placement.job.0);
                return Ok((TeamId { token, agent: agent.into() }, size));
            }
        }
        static EXCHANGED: OnceLock<Option<(String, u32)>> = OnceLock::new();
        let own = self.new_team_id()?.to_string();
        let exchanged = EXCHANGED.get_or_init(|| exchange::from_first_rank(placement, &own));
        let (id, size) = exchanged.as_ref().ok_or_else(|| match placement.size {
            Some(_) => error!(
                InvalidArgument,
                "the ranks need a place to meet: set DPUCOLL_RENDEZVOUS, or rendezvous in host.toml, \
                 to the fabric address of one of their agents"
            ),
            None => error!(
                InvalidArgument,
                "the launcher's variables give no size, and its PMI or PMIx server does not answer; \
                 set RANK and WORLD_SIZE"
            ),
        })?;
        Ok((id.parse()?, *size))
    }

    pub(crate) fn queue(&self) -> &Arc<Queue> {
        &self.queue
    }
}

impl std::fmt::Debug for Session {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Session").field("agent", &self.queue.connection.address).finish()
    }
}
