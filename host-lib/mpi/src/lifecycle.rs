//! Starting with MPI, and ending with it.

use crate::abi::{ABI, Code, Family, SUCCESS, Word, out};
use crate::policy::Mode;
use crate::{communicators, errors, report};
use dpucoll::{Result, Session};
use dpucoll_common::launcher::variable;
use dpucoll_common::{ensure, error};
use std::sync::OnceLock;

pub struct Layer {
    pub session: Session,
    pub mode: Mode,
    /// Some rank's agent is on a DPU.
    pub has_remote_agents: bool,
    /// A communicator of this rank alone, which the program does not know.
    pub private: Word,
}

/// Set if every rank offloads.
pub static LAYER: OnceLock<Layer> = OnceLock::new();

wrap!("Init", (count, words), |host| start(host()));
wrap!("Init_thread", (count, words, required, provided), |host| start(host()));
wrap!("Finalize", (), |host| {
    // Callbacks that run inside it may still call collectives.
    let code = host();
    communicators::forget_all();
    report::print();
    code
});

fn start(code: Code) -> Code {
    match (code, ABI.family) {
        (SUCCESS, Family::Unknown) => {
            eprintln!("dpucoll: this MPI is neither Open MPI nor MPICH, so nothing is offloaded")
        }
        (SUCCESS, _) => {
            return agree_and_connect()
                .map_or_else(|error| errors::raise(ABI.world, &error), |()| SUCCESS);
        }
        _ => {}
    }
    code
}

fn agree_and_connect() -> Result<()> {
    let text = variable("DPUCOLL_MPI_OFFLOAD").unwrap_or("auto".into());
    let mode: Mode = text.parse().map_err(|_| {
        error!(InvalidArgument, "DPUCOLL_MPI_OFFLOAD must be auto, always or never, not {text:?}")
    })?;
    report::start(communicators::place(ABI.world).0);
    let session = (mode != Mode::Never).then(Session::connect).transpose();

    let is_remote = matches!(&session, Ok(Some(session)) if session.is_remote());
    let mut facts = [1u8 << mode as u8, session.is_err().into(), is_remote.into()];
    host!(
        "Allreduce",
        ABI.in_place,
        out(&mut facts),
        facts.len(),
        ABI.byte,
        ABI.family.predefined("op_bor", 0x5800_0008),
        ABI.world
    );
    let [modes, has_failures, has_remote_agents] = facts;
    ensure!(modes.is_power_of_two(), Mismatch, "the ranks set DPUCOLL_MPI_OFFLOAD differently");

    match session {
        Err(error) if mode == Mode::Always => return Err(error),
        Err(error) => eprintln!("dpucoll: nothing is offloaded: {error}"),
        Ok(Some(session)) if has_failures == 0 => {
            let mut private: Word = 0;
            host!("Comm_dup", ABI.own, out(&mut private));
            let layer = LAYER.get_or_init(|| Layer {
                session,
                mode,
                has_remote_agents: has_remote_agents != 0,
                private,
            });
            [ABI.world, ABI.own]
                .into_iter()
                .try_for_each(|handle| communicators::form(layer, handle))?;
        }
        Ok(_) => {
            ensure!(mode != Mode::Always, AgentUnavailable, "another rank cannot reach its agent")
        }
    }
    Ok(())
}
