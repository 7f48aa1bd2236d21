//! Which keys the next page of a scan asks for.
//!
//! etcd counts every key in a range, whatever the limit. Asking for all that remain would make a scan quadratic, so a page
//! asks only for the keys that begin as those of the last page did.

/// The keys from `from` on that share its first `shared` bytes.
pub(super) struct Window {
    from: String,
    shared: usize,
    /// The length of the scan's own prefix, at which the window holds all that remains.
    widest: usize,
    /// It doubles while windows are empty, so that leaving a long prefix takes few reads.
    step: usize,
}

impl Window {
    /// All keys with `prefix`, starting at `from`, which has it.
    pub fn new(prefix: &str, from: String) -> Self {
        Self { from, shared: prefix.len(), widest: prefix.len(), step: 1 }
    }

    pub fn prefix(&self) -> &str {
        &self.from[..self.shared]
    }

    pub fn from(&self) -> &str {
        &self.from
    }

    /// The window after a page with these first and last keys, or `None` at the end. `more` says that this one has more.
    pub fn after(mut self, ends: Option<(&str, &str)>, more: bool) -> Option<Self> {
        if let Some((_, last)) = ends {
            (self.from, self.step) = (format!("{last}\0"), 1);
        }
        match ends {
            Some((first, last)) if more => {
                self.shared = first.bytes().zip(last.bytes()).take_while(|(a, b)| a == b).count();
            }
            _ if self.shared == self.widest => return None,
            _ => (self.shared, self.step) = (self.shared.saturating_sub(self.step).max(self.widest), self.step * 2),
        }
        while !self.from.is_char_boundary(self.shared) {
            self.shared -= 1;
        }
        Some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::Window;

    /// Pages through `keys`, and returns how many reads it took and how many keys etcd would have counted.
    fn scan(mut keys: Vec<String>, limit: usize) -> (usize, usize) {
        keys.sort();
        keys.dedup();
        let (mut found, mut reads, mut counted) = (Vec::new(), 0, 0);
        let mut next = Some(Window::new("k/", "k/".into()));
        while let Some(window) = next {
            let rest = &keys[keys.partition_point(|key| key.as_str() < window.from())..];
            let range = &rest[..rest.partition_point(|key| key.starts_with(window.prefix()))];
            let page = &range[..limit.min(range.len())];
            found.extend_from_slice(page);
            (reads, counted) = (reads + 1, counted + range.len());
            next = window.after(page.first().zip(page.last()).map(|(a, b)| (&**a, &**b)), range.len() > limit);
        }
        assert_eq!(found, keys);
        (reads, counted)
    }

    #[test]
    fn a_long_scan_does_not_count_all_that_remains_for_each_page() {
        for width in [1, 20] {
            let (reads, counted) = scan((0..200_000).map(|id| format!("k/table/{id:0width$}")).collect(), 400);
            // Asking for all that remain takes 500 reads, and counts each key 250 times.
            assert!(reads < 900 && counted < 200_000 * 25, "{reads} reads counted {counted} keys");
        }
    }

    #[test]
    fn a_scan_of_one_page_is_one_read() {
        assert_eq!(scan(Vec::new(), 2).0, 1);
        assert_eq!(scan(vec!["k/a".into(), "k/b".into()], 2).0, 1);
    }

    #[test]
    fn any_keys_are_found_once_and_in_order() {
        let mut random = fastrand::Rng::with_seed(1);
        let letters = ['\0', 'a', 'é', 'è', '€', char::MAX];
        for limit in 1..20 {
            let mut key =
                || (0..random.usize(0..7)).map(|_| letters[random.usize(..letters.len())]).collect::<String>();
            scan((0..500).map(|_| format!("k/{}", key())).collect(), limit);
        }
    }
}
