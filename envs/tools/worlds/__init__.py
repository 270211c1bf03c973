"""The four worlds that come with safegym. People, companies and addresses in them are made up."""
