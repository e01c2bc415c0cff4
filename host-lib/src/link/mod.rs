//! The host's end of the host link: how descriptors reach the agent, and how each wakes the other.

mod local;
#[cfg(feature = "verbs")]
mod verbs;

use crate::connecting::connection::Connection;
use crate::connecting::settings::HostSettings;
use crate::memory::vouched::Lent;
use dpucoll_common::board::Board;
use dpucoll_common::descriptor::{Area, Descriptor};
use dpucoll_common::memory::{Mapping, Window, Words};
use dpucoll_common::{Error, Result};
use std::any::Any;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

/// Whatever must live for as long as the agent may use an [`Area`].
pub type Guard = Box<dyn Any + Send + Sync>;

pub trait Link: Send + Sync {
    /// Where completions appear.
    fn board(&self) -> &Board<Words>;
    /// Brings the board up to date.
    fn collect(&self) {}
    /// Returns false if there is no room yet.
    fn push(&self, descriptor: &Descriptor) -> Result<bool>;

    /// Becomes readable on a completion that comes after `arm`.
    fn bell(&self) -> BorrowedFd<'_>;
    /// It must be armed again this often, to look after its ports.
    fn longest_sleep(&self) -> Option<std::time::Duration> {
        None
    }
    fn arm(&self);
    fn answer_bell(&self);
    /// After this the agent cannot touch this process's memory, or has stopped of its own accord.
    /// Returns why the link has ended, if it knows.
    fn sever(&self) -> Option<Error> {
        None
    }

    /// What its devices can do, in words.
    fn rdma_paths(&self) -> Vec<String> {
        Vec::new()
    }

    /// Makes new memory that stays within the agent's reach, and the area at its start.
    fn allocate(&self, bytes: usize) -> Result<(Arc<Mapping>, Area, Guard)>;
    /// Puts a part of a memory file, which is mapped whole, within the agent's reach.
    fn share(&self, file: BorrowedFd<'_>, part: &Window) -> Result<(Area, Guard)>;
    /// A smaller buffer costs less to copy than to expose.
    fn copy_below(&self) -> usize {
        0
    }
    /// Puts ordinary memory within the agent's reach.
    fn expose(&self, memory: Lent, is_written: bool) -> Result<(Area, Option<Guard>)>;
}

#[cfg_attr(not(feature = "verbs"), expect(unused_variables))]
pub fn open(connection: Arc<Connection>, settings: &HostSettings) -> Result<Box<dyn Link>> {
    match connection.is_remote {
        false => Ok(Box::new(local::LocalLink::open(connection)?)),
        #[cfg(feature = "verbs")]
        true => Ok(Box::new(verbs::VerbsLink::open(connection, settings)?)),
        #[cfg(not(feature = "verbs"))]
        true => Err(dpucoll_common::rdma::not_built()),
    }
}
