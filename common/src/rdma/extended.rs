//! The functions that libibverbs has only inline in its header. A table of them lies just before an open context.

use ibverbs_sys as ffi;
use std::ffi::c_int;

/// How many words before the context each is. These are part of the library's ABI.
const QUERY_DEVICE: usize = 13;
const ADVISE: usize = 39;
const PREFETCH: [u32; 2] = [0, 1];
const AT_ONCE: u32 = 1;

type Query = unsafe extern "C" fn(
    *mut ffi::ibv_context,
    *const (),
    *mut ffi::ibv_device_attr_ex,
    usize,
) -> c_int;
type Advise = unsafe extern "C" fn(*mut ffi::ibv_pd, u32, u32, *mut ffi::ibv_sge, u32) -> c_int;

/// # Safety
/// The context must be open, and `F` the type of that entry.
unsafe fn entry<F: Copy>(context: *mut ffi::ibv_context, words_before: usize) -> Option<F> {
    // SAFETY: an extended context follows the size of itself and its table together.
    unsafe {
        let is_there = (*context).abi_compat.addr() == usize::MAX
            && context.cast::<usize>().sub(1).read()
                >= size_of::<ffi::ibv_context>() + words_before * size_of::<usize>();
        if is_there { context.cast::<Option<F>>().sub(words_before).read() } else { None }
    }
}

/// Whether the other end of a reliable connection can read and write memory that is paged on demand.
///
/// # Safety
/// The context must be open.
pub(super) unsafe fn pages_on_demand(context: *mut ffi::ibv_context) -> bool {
    let mut all = ffi::ibv_device_attr_ex::default();
    // SAFETY: by this function's contract, and it fills no more than the size that it is given.
    let status = unsafe {
        entry::<Query>(context, QUERY_DEVICE)
            .map(|query| query(context, std::ptr::null(), &mut all, size_of_val(&all)))
    };
    let needed = ffi::IBV_ODP_SUPPORT_READ | ffi::IBV_ODP_SUPPORT_WRITE;
    status == Some(0)
        && all.odp_caps.general_caps & u64::from(ffi::IBV_ODP_SUPPORT) != 0
        && all.odp_caps.per_transport_caps.rc_odp_caps & needed == needed
}

/// Gives the device the pages of a region now, so that its first access does not fault. It is only advice.
///
/// # Safety
/// The region must be live, and paged on demand.
pub(super) unsafe fn prefetch(region: &ffi::ibv_mr, is_written: bool) {
    const MOST_BYTES: usize = 1 << 30;
    let part = |offset: usize| ffi::ibv_sge {
        addr: (region.addr.addr() + offset) as u64,
        length: (region.length - offset).min(MOST_BYTES) as u32,
        lkey: region.lkey,
    };
    let mut parts: Vec<_> = (0..region.length).step_by(MOST_BYTES).map(part).collect();
    // SAFETY: a live region keeps its context and its domain.
    unsafe {
        if let Some(advise) = entry::<Advise>(region.context, ADVISE) {
            advise(
                region.pd,
                PREFETCH[usize::from(is_written)],
                AT_ONCE,
                parts.as_mut_ptr(),
                parts.len() as u32,
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Write;
    use std::process::{Command, Stdio};

    #[test]
    fn the_numbers_are_those_of_the_installed_header() {
        let [read, write] = PREFETCH;
        let source = format!(
            "#include <infiniband/verbs.h>
            #define BEFORE(entry) (offsetof(struct verbs_context, context) - offsetof(struct verbs_context, entry)) / sizeof(void *)
            _Static_assert(BEFORE(sz) == 1 && BEFORE(query_device_ex) == {QUERY_DEVICE} && BEFORE(advise_mr) == {ADVISE}, \"\");
            _Static_assert(IBV_ADVISE_MR_ADVICE_PREFETCH == {read} && IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE == {write}, \"\");
            _Static_assert(IBV_ADVISE_MR_FLAG_FLUSH == {AT_ONCE}, \"\");"
        );
        let mut compiler = Command::new("cc")
            .args(["-fsyntax-only", "-xc", "-"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
