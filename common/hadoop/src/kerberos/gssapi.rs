//! The few calls of MIT's GSSAPI that a server needs.
//!
//! The library is loaded at its first use, so a cluster with no Kerberos does not need it installed.

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

use anyhow::{Context as _, Result, anyhow, ensure};
use libloading::Library;

const LIBRARY: &str = "libgssapi_krb5.so.2";
const ACCEPT: c_int = 2;
const IS_ANONYMOUS: u32 = 64;

type Handle = *mut c_void;
type Status = *mut u32;
type Unused = *const c_void;

#[repr(C)]
struct Buffer(usize, *const u8);

/// Keys and values, and how many there are.
#[repr(C)]
struct CredentialStore(u32, *const [*const c_char; 2]);

/// Declares each function, with the parameters that follow its minor status.
macro_rules! functions {
    ($($name:ident($($parameter:ty),*);)+) => {
        struct Functions {
            $($name: unsafe extern "C" fn(Status, $($parameter),*) -> u32,)+
            _library: Library,
        }

        fn load() -> Result<Functions, libloading::Error> {
            // SAFETY: loading it only sets up its own state. Each type is that of RFC 2744 or of
            // gssapi_ext.h, and the library stays loaded for as long as these pointers exist.
            unsafe {
                let library = Library::new(LIBRARY)?;
                Ok(Functions { $($name: *library.get(stringify!($name))?,)+ _library: library })
            }
        }
    };
}

functions! {
    gss_import_name(*const Buffer, Unused, *mut Handle);
    gss_display_name(Handle, *mut Buffer, Unused);
    gss_acquire_cred_from(Handle, u32, Unused, c_int, *const CredentialStore, *mut Handle, Unused, Unused);
    gss_accept_sec_context(*mut Handle, Handle, *const Buffer, Unused, *mut Handle, Unused, *mut Buffer, *mut u32, Unused, Unused);
    gss_wrap(Handle, c_int, u32, *const Buffer, *mut c_int, *mut Buffer);
    gss_unwrap(Handle, *const Buffer, *mut Buffer, *mut c_int, Unused);
    gss_display_status(u32, c_int, Unused, *mut u32, *mut Buffer);
    gss_release_buffer(*mut Buffer);
    gss_release_name(*mut Handle);
    gss_release_cred(*mut Handle);
    gss_delete_sec_context(*mut Handle, Unused);
}

type Gss = &'static Functions;

fn functions() -> Result<Gss> {
    static LOADED: OnceLock<Result<Functions, libloading::Error>> = OnceLock::new();
    LOADED.get_or_init(load).as_ref().map_err(|error| {
        anyhow!("Kerberos needs MIT's library, as from Debian's libgssapi-krb5-2: {error}")
    })
}

fn input(bytes: &[u8]) -> Buffer {
    Buffer(bytes.len(), bytes.as_ptr())
}

impl Functions {
    /// Makes a call that may fill a buffer. Its status may also only warn, as of a message that is
    /// repeated, and here that is a failure too.
    fn call(&self, call: impl FnOnce(Status, *mut Buffer) -> u32) -> Result<Vec<u8>> {
        let (mut minor, mut output) = (0, Buffer(0, null()));
        let major = call(&raw mut minor, &raw mut output);
        let bytes = self.take(output);
        // The mechanism's own words say most.
        let (code, kind) = if minor == 0 { (major, 1) } else { (minor, 2) };
        ensure!(major == 0, self.describe(code, kind));
        Ok(bytes)
    }

    fn describe(&self, code: u32, kind: c_int) -> String {
        let mut text = Buffer(0, null());
        // SAFETY: each pointer is to a live value, or is null where that is allowed.
        unsafe { (self.gss_display_status)(&mut 0, code, kind, null(), &mut 0, &raw mut text) };
        String::from_utf8_lossy(&self.take(text)).trim_end_matches('\0').to_owned()
    }

    fn take(&self, mut buffer: Buffer) -> Vec<u8> {
        if buffer.1.is_null() {
            return Vec::new();
        }
        // SAFETY: the library has filled it with this many bytes, and it is released once, after the copy.
        unsafe {
            let bytes = std::slice::from_raw_parts(buffer.1, buffer.0).to_vec();
            (self.gss_release_buffer)(&mut 0, &raw mut buffer);
            bytes
        }
    }
}

struct Name(Gss, Handle);

impl Drop for Name {
    fn drop(&mut self) {
        // SAFETY: it is null, or a name that only this owns.
        unsafe { (self.0.gss_release_name)(&mut 0, &raw mut self.1) };
    }
}

/// A server's keys.
pub struct Keytab(Gss, Handle);

// SAFETY: MIT's library locks a credential for each use, on any thread.
unsafe impl Send for Keytab {}
// SAFETY: as above.
unsafe impl Sync for Keytab {}

impl Drop for Keytab {
    fn drop(&mut self) {
        // SAFETY: it is null, or a credential that only this owns.
        unsafe { (self.0.gss_release_cred)(&mut 0, &raw mut self.1) };
    }
}

/// What a client's ticket has shown.
pub struct Accepted {
    pub principal: String,
    /// The server's own proof. It is empty if the client asked for none.
    pub reply: Vec<u8>,
    pub context: Context,
}

impl Keytab {
    /// With no `principal`, it takes tickets for any that the file has.
    pub fn open(path: &Path, principal: Option<&str>) -> Result<Self> {
        std::fs::File::open(path)?;
        let (gss, path) = (functions()?, CString::new(path.as_os_str().as_bytes())?);
        let (mut name, mut keytab) = (Name(gss, null_mut()), Self(gss, null_mut()));
        if let Some(text) = principal.map(|it| input(it.as_bytes())) {
            // SAFETY: `text` outlives the call. With no type, it is read as a principal.
            gss.call(|minor, _| unsafe {
                (gss.gss_import_name)(minor, &text, null(), &mut name.1)
            })?;
        }
        let entry = [c"keytab".as_ptr(), path.as_ptr()];
        let (store, acquire) = (CredentialStore(1, &entry), gss.gss_acquire_cred_from);
        // SAFETY: the store and its texts outlive the call, which copies them.
        gss.call(|minor, _| unsafe {
            acquire(minor, name.1, u32::MAX, null(), ACCEPT, &store, &mut keytab.1, null(), null())
        })?;
        Ok(keytab)
    }

    /// `token` is Kerberos's own, or SPNEGO's around that. Either takes one step.
    pub fn accept(&self, token: &[u8]) -> Result<Accepted> {
        let (gss, token, mut flags) = (self.0, input(token), 0);
        let (mut context, mut client) = (Context(gss, null_mut()), Name(gss, null_mut()));
        let (accept, own, name) =
            (gss.gss_accept_sec_context, &raw mut context.1, &raw mut client.1);
        // SAFETY: each pointer is to a live value, or is null where that is allowed.
        let reply = gss.call(|minor, reply| unsafe {
            accept(
                minor,
                own,
                self.1,
                &token,
                null(),
                name,
                null(),
                reply,
                &mut flags,
                null(),
                null(),
            )
        })?;
        ensure!(flags & IS_ANONYMOUS == 0, "the ticket is anonymous");
        // SAFETY: the call above has succeeded, and so has set the name.
        let name = gss
            .call(|minor, text| unsafe { (gss.gss_display_name)(minor, client.1, text, null()) })?;
        let principal = String::from_utf8(name).context("its principal is not UTF-8")?;
        Ok(Accepted { principal, reply, context })
    }
}

/// The keys that the server shares with one client.
pub struct Context(Gss, Handle);

// SAFETY: a context is tied to no thread, and `&mut self` lets only one use it at a time.
unsafe impl Send for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it is null, or a context that only this owns.
        unsafe { (self.0.gss_delete_sec_context)(&mut 0, &raw mut self.1, null()) };
    }
}

impl Context {
    pub fn wrap(&mut self, plain: &[u8], encrypts: bool) -> Option<Vec<u8>> {
        let (gss, plain, mut is_encrypted) = (self.0, input(plain), 0);
        // SAFETY: the context is established, and each pointer is to a live value.
        let wrapped = gss.call(|minor, wrapped| unsafe {
            (gss.gss_wrap)(minor, self.1, encrypts.into(), 0, &plain, &mut is_encrypted, wrapped)
        });
        wrapped.ok().filter(|_| is_encrypted != 0 || !encrypts)
    }

    pub fn unwrap(&mut self, wrapped: &[u8], must_be_encrypted: bool) -> Option<Vec<u8>> {
        let (gss, wrapped, mut was_encrypted) = (self.0, input(wrapped), 0);
        // SAFETY: the context is established, and each pointer is to a live value, or null where allowed.
        let plain = gss.call(|minor, plain| unsafe {
            (gss.gss_unwrap)(minor, self.1, &wrapped, plain, &mut was_encrypted, null())
        });
        plain.ok().filter(|_| was_encrypted != 0 || !must_be_encrypted)
    }
}
