//! Sessions and their memory.

use crate::status::{Out, Status, free, make, status};
use crate::{given, text};
use dpucoll::raw::Registration;
use dpucoll::{Buffer, Session};
use dpucoll_common::{ensure, lock};
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Mutex;

static BUFFERS: Mutex<BTreeMap<usize, Buffer<u8>>> = Mutex::new(BTreeMap::new());

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_session_open(
    agent: *const c_char,
    session: Out<'_, Session>,
) -> Status {
    make(session, || {
        // SAFETY: the caller passes a string or null.
        unsafe { text(agent, "agent") }?.map_or_else(Session::connect, Session::connect_to)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_session_free(session: Option<Box<Session>>) {
    free(session);
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_alloc(
    session: Option<&Session>,
    bytes: usize,
    memory: Option<&mut MaybeUninit<*mut u8>>,
) -> Status {
    status(|| {
        let memory = given(memory, "memory")?.write(std::ptr::null_mut());
        let mut buffer = given(session, "session")?.alloc::<u8>(bytes)?;
        *memory = buffer.as_mut_ptr();
        lock(&BUFFERS).insert(memory.addr(), buffer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_free(memory: *mut u8) -> Status {
    status(|| {
        let buffer = lock(&BUFFERS).remove(&memory.addr());
        ensure!(
            buffer.is_some() || memory.is_null(),
            InvalidArgument,
            "{memory:p} did not come from dpucoll_alloc()"
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn dpucoll_register(
    session: Option<&Session>,
    memory: *mut u8,
    bytes: usize,
    registration: Out<'_, Registration>,
) -> Status {
    // SAFETY: the caller keeps the memory mapped.
    make(registration, || unsafe { Registration::new(given(session, "session")?, memory, bytes) })
}

#[unsafe(no_mangle)]
pub extern "C" fn dpucoll_registration_free(registration: Option<Box<Registration>>) {
    free(registration);
}
