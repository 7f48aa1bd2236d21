//! The secret that a caller presents.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use tonic::metadata::AsciiMetadataValue;

use crate::error::{Error, Result};
use crate::file::{File, Reloading};
use crate::limits::MAX_TOKEN_BYTES;

/// A bearer token. Clones are cheap, and nothing prints it.
#[derive(Clone)]
pub struct Token(Source);

#[derive(Clone)]
enum Source {
    Given(AsciiMetadataValue),
    File(Arc<Reloading<AsciiMetadataValue>>),
}

impl Token {
    /// A token of printable ASCII characters. Blanks around it are ignored.
    pub fn new(secret: &str) -> Result<Self> {
        let header = header(secret).map_err(|reason| Error::Invalid { what: "token", reason })?;
        Ok(Self(Source::Given(header)))
    }

    /// The token in a file, which may also have blank lines and `#` comments. A change takes effect within a second.
    pub fn from_file(path: impl Into<PathBuf>) -> Result<Self> {
        let file = File::new("--token-file", path);
        let source = Reloading::new(vec![file.clone()], move || {
            let text = file.read()?;
            let lines: Vec<&str> = text.lines().filter(|line| !line.trim_start().starts_with('#')).collect();
            header(&lines.join("\n")).map_err(|reason| file.unusable(reason))
        })?;
        Ok(Self(Source::File(Arc::new(source))))
    }

    pub(crate) fn header(&self) -> AsciiMetadataValue {
        match &self.0 {
            Source::Given(header) => header.clone(),
            Source::File(file) => file.get(),
        }
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").finish_non_exhaustive()
    }
}

fn header(secret: &str) -> Result<AsciiMetadataValue, String> {
    let secret = secret.trim();
    let is_token = (1..=MAX_TOKEN_BYTES).contains(&secret.len()) && secret.bytes().all(|byte| byte.is_ascii_graphic());
    let header = format!("Bearer {secret}").parse::<AsciiMetadataValue>().ok().filter(|_| is_token);
    let mut header = header.ok_or_else(|| {
        format!("give the token alone: one word of at most {MAX_TOKEN_BYTES} printable ASCII characters")
    })?;
    header.set_sensitive(true);
    Ok(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_one_word_and_is_never_shown() {
        let token = Token::new(" hunter2\r\n").unwrap();
        assert_eq!(token.header(), "Bearer hunter2");
        assert!(!format!("{token:?} {:?}", token.header()).contains("hunter2"));
        for bad in ["", "ann admin hunter2", "hunter2é", &"hunter2".repeat(MAX_TOKEN_BYTES)] {
            let error = Token::new(bad).unwrap_err();
            assert!(!format!("{error} {error:?}").contains("hunter2"));
        }
    }
}
