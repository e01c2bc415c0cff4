//! Starting with MPI, and ending with it.

use crate::call::Reason;
use crate::choice::policy::{Mode, POLICY, Policy};
use crate::choice::table::{self, Table};
use crate::choice::{profile, report};
use crate::host::abi::Family;
use crate::host::{self, ABI, Code, SUCCESS, array, errors, out};
use crate::job::communicators::{self, Communicator};
use crate::job::{Agent, Facts, JOB, Job, Wishes};
use crate::run::waiting;
use dpucoll::{Error, Result, Session};
use dpucoll_common::launcher::variable;
use dpucoll_common::variables::complain;
use dpucoll_common::{ensure, error};

wrap!("Init", (count, words), |host| start(host()));
wrap!("Init_thread", (count, words, required, provided), |host| start(host()));
wrap!("Finalize", (), |host| {
    let measured = profile::get().map(|profile| profile.measured());
    measured.iter().for_each(report::print);
    JOB.get().into_iter().flat_map(|job| &job.agent).for_each(Agent::catch_up);
    // Callbacks that run inside it may still call collectives.
    let code = host();
    communicators::forget_all();
    JOB.get().into_iter().flat_map(|job| &job.agent).for_each(Agent::leave);
    code
});

fn start(code: Code) -> Code {
    match (code, ABI.family) {
        (SUCCESS, Family::Unknown) => {
            complain(
                "dpucoll: this MPI has neither Open MPI's ABI, MPICH's nor the standard one, so nothing is offloaded",
            );
            code
        }
        (SUCCESS, _) => {
            agree_and_connect().map_or_else(|error| errors::raise(ABI.world, &error), |()| SUCCESS)
        }
        _ => code,
    }
}

/// Whether each holds on any rank.
fn on_any_rank<const N: usize>(own: [bool; N]) -> [bool; N] {
    let mut any = own.map(u8::from);
    host::join_bits(ABI.world, &mut any);
    any.map(|any| any != 0)
}

/// Rank 0's, so that all ranks have the same one.
fn users_table() -> Result<Table> {
    let mut text = Vec::new();
    if host::place(ABI.world).0 == 0 {
        text = serde_json::to_vec(&table::file().map(|file| table::read(&file)).transpose())
            .unwrap_or_default();
    }
    let mut len = text.len();
    host!("Bcast", out(&mut len), size_of::<usize>(), ABI.byte, 0, ABI.world);
    text.resize(len, 0);
    host!("Bcast", array(&mut text), len, ABI.byte, 0, ABI.world);
    let text =
        serde_json::from_slice::<Result<Option<String>, Error>>(&text).unwrap_or(Ok(None))?;
    text.map_or(Ok(Table::empty()), |text| Table::parse(&text))
}

fn agree_and_connect() -> Result<()> {
    let text = variable("DPUCOLL_MPI_OFFLOAD").unwrap_or("auto".into());
    let mode: Mode = text.parse().map_err(|_| {
        error!(InvalidArgument, "DPUCOLL_MPI_OFFLOAD must be auto, always or never, not {text:?}")
    })?;
    let session = (mode != Mode::Never).then(Session::connect);
    let own = session.iter().flatten().map(Facts::of).next().unwrap_or_default();
    let [auto, always, never, reports, has_failures, has_dpu, has_small_agent, has_faster_network] =
        on_any_rank([
            mode == Mode::Auto,
            mode == Mode::Always,
            mode == Mode::Never,
            variable("DPUCOLL_MPI_REPORT").is_some_and(|value| value != "0"),
            matches!(session, Some(Err(_))),
            own.has_dpu,
            own.has_small_agent,
            own.has_faster_network,
        ]);
    let modes = [auto, always, never].into_iter().filter(|is_set| *is_set).count();
    ensure!(modes == 1, Mismatch, "the ranks set DPUCOLL_MPI_OFFLOAD differently");

    let session = match session {
        None => Err(Reason::Off),
        Some(Ok(session)) if !has_failures => Ok(session),
        Some(Err(error)) if always => return Err(error),
        Some(_) if always => {
            return Err(error!(AgentUnavailable, "another rank cannot reach its agent"));
        }
        Some(outcome) => {
            if let Err(error) = outcome {
                complain(format_args!("dpucoll: nothing is offloaded: {error}"));
            }
            Err(Reason::NoAgent)
        }
    };
    if session.is_err() && !reports {
        return Ok(());
    }
    let facts = Facts { has_dpu, has_small_agent, has_faster_network };
    let table = users_table()?;
    let (job, formed) = Job::new(session, facts, Wishes { uses_engine: auto, reports })?;
    let job = JOB.get_or_init(|| job);
    if let Some(formed) = formed {
        waiting::until(|patience| formed.wait_for(patience));
        formed.wait()?;
        job.agent.iter().try_for_each(|agent| agent.root()?.ready())?;
        waiting::calibrate();
    }
    for handle in [ABI.world, ABI.own] {
        communicators::replace(handle, Some(Communicator::agree(job, handle, None)));
    }
    POLICY.get_or_init(|| Policy { mode, table, is_racing: false.into() });
    if reports {
        profile::start();
    }
    Ok(())
}
